"""What a sound model is checked on when the recipe has no samples: a few sounds that are synthesised here.

They also calibrate, and so decide an artifact's bytes. For that reason they are made with arithmetic alone:
NumPy's sine rounds differently on each machine.
"""

from functools import cache

import numpy as np

from weightsmith.tensors.tensor import Array

# The silence comes last, so that it can be left out for a model that has no answer to it.
SOUNDS = ("low voice", "high voice", "shout", "quiet voice", "voice in noise", "tones", "noise", "silence")

_FULL_SCALE = 32767
_SINE_STEPS = 1 << 14
_SYLLABLES_PER_SECOND = 4
# The range of each of a vowel's first three formants, and its width, in Hz.
_FORMANTS = ((280, 800, 90), (850, 2300, 120), (2400, 3100, 170))
_HIGHEST_HARMONIC = 4500


@cache
def sound(name: str, rate: int) -> Array:
    """One of SOUNDS, as 16-bit samples at this rate. Don't change it: all callers share it."""
    random = np.random.RandomState(SOUNDS.index(name))
    match name:
        case "low voice":
            wave = 0.4 * _voice(3.0, 110, rate, random)
        case "high voice":
            wave = 0.25 * _voice(2.0, 220, rate, random)
            # A pause of digital silence, as an editor or a noise gate leaves.
            wave[rate * 3 // 4 : rate * 5 // 4] = 0
        case "shout":
            # Loud enough to clip.
            wave = 3 * _voice(1.5, 290, rate, random)
        case "quiet voice":
            wave = 0.002 * _voice(1.25, 160, rate, random)
        case "voice in noise":
            wave = 0.3 * _voice(4.0, 135, rate, random) + 0.05 * _pink_noise(4.0, rate, random)
        case "tones":
            wave = 0.6 * _tones(2.5, rate, random)
        case "noise":
            wave = 0.8 * _pink_noise(1.0, rate, random)
        case _:
            wave = np.zeros(rate)
    return np.asarray(np.rint(wave.clip(-1, 1) * _FULL_SCALE), np.int16)


def _voice(seconds: float, pitch: float, rate: int, random: np.random.RandomState) -> Array:
    """Syllables: harmonics of a wandering pitch, shaped by moving formants, with hiss between them."""
    length = int(seconds * rate)
    syllable = rate // _SYLLABLES_PER_SECOND
    pitches = pitch * (0.8 + 0.4 * _wander(length, syllable, random))
    turns = np.cumsum(pitches / rate)
    formants = [
        (low + (high - low) * _wander(length, syllable, random), width) for low, high, width in _FORMANTS
    ]
    voiced = np.zeros(length)
    for harmonic in range(1, int(min(_HIGHEST_HARMONIC, rate / 2.5) / pitch) + 1):
        gain = np.zeros(length)
        for centre, width in formants:
            distance = (harmonic * pitches - centre) / width
            gain += 1 / (1 + distance * distance)
        voiced += (gain + 0.1) / harmonic * _sine(harmonic * turns)

    swell = _sine(np.arange(length) / syllable)
    hiss = 0.2 * np.diff(random.random_sample(length + 1))
    return _normalised(_normalised(voiced) * (swell + 0.6).clip(0, 1) + hiss * (-swell - 0.6).clip(0.01, 1))


def _tones(seconds: float, rate: int, random: np.random.RandomState) -> Array:
    """Plucked notes with their overtones, over a tone that rises through the whole range."""
    length = int(seconds * rate)
    time = np.arange(length) / rate
    notes = (time * 5).astype(np.int64)
    pitches = 55 * random.randint(2, 16, size=notes[-1] + 1, dtype=np.int64)[notes]
    decay = 1 / (1 + 8 * (time * 5 - notes))
    wave = 0.2 * _sine(0.2 * rate * time * time / seconds)
    for harmonic in (1, 2, 3, 4):
        wave += decay / harmonic * _sine(harmonic * pitches * time)
    return _normalised(wave)


def _pink_noise(seconds: float, rate: int, random: np.random.RandomState) -> Array:
    """Noise that is as strong in each octave, like rain or traffic."""
    length = int(seconds * rate)
    wave = np.zeros(length)
    for octave in range(9):
        wave += _wander(length, 1 << octave, random) - 0.5
    return _normalised(wave)


def _wander(length: int, step: int, random: np.random.RandomState) -> Array:
    """Straight lines between random values from 0 to 1, which are `step` samples apart."""
    values = random.random_sample(length // step + 2)
    index, offset = np.divmod(np.arange(length), step)
    return np.asarray(values[index] + (values[index + 1] - values[index]) * (offset / step))


def _normalised(wave: Array) -> Array:
    return np.asarray(wave / np.abs(wave).max())


def _sine(turns: Array) -> Array:
    """The sine of angles that are given in whole turns."""
    return np.asarray(_sine_table()[(turns * _SINE_STEPS).astype(np.int64) % _SINE_STEPS])


@cache
def _sine_table() -> Array:
    """One period, from the Taylor series."""
    angles = np.arange(_SINE_STEPS) * (2 * np.pi / _SINE_STEPS)
    term = angles
    total = angles
    for power in range(3, 33, 2):
        term = -term * angles * angles / (power * (power - 1))
        total = total + term
    return total
