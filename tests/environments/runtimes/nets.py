"""Small models that every runtime can take, but for `Odd`."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU())
        self.head = nn.Linear(32, 64)

    def embed(self, image):
        return self.features(image).mean((2, 3))

    def forward(self, image):
        return self.head(self.embed(image))


class Stream(nn.Module):
    """Integer and nested inputs, a constant, and state."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 5)
        self.lstm = nn.LSTM(5, 6, batch_first=True)

    def forward(self, ids, state, gain):
        steps, state = self.lstm(self.words(ids), state)
        return steps * gain, state


class Branching(Classifier):
    def forward(self, image):
        logits = super().forward(image)
        return logits if image.mean() < 2 else -logits


class Special(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


class Odd(Classifier):
    def __init__(self):
        super().__init__()
        self.last = Special()

    def forward(self, image):
        return self.last(super().forward(image))


class Passing(nn.Linear):
    """It ignores an input, returns one tensor twice, and passes an input on."""

    def __init__(self):
        super().__init__(4, 4)

    def forward(self, signal, spare, memory):
        result = super().forward(signal - memory)
        return result, result, memory


class Loud(Classifier):
    """Its weights fit in float16, and a value inside it doesn't."""

    def forward(self, image):
        squares = (super().forward(image) * 1e4) ** 2
        return squares / squares.sum(1, keepdim=True)


class Centred(Classifier):
    """It pads or crops the image to a height of 8."""

    def forward(self, image):
        missing = 8 - image.shape[2]
        return super().forward(nn.functional.pad(image, [0, 0, missing // 2, missing - missing // 2]))


class Pooled(Classifier):
    def forward(self, image):
        return super().forward(nn.functional.adaptive_avg_pool2d(image, 4))


class Resizing(nn.Module):
    """Its sizes reach a reshape and an interpolation, which pnnx freezes unless it sees two sizes."""

    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(3, 4, 3, 2, 1)
        self.mix = nn.Linear(4, 4)

    def forward(self, image):
        features = self.down(image)
        tokens = self.mix(features.flatten(2).transpose(1, 2))
        features = tokens.transpose(1, 2).reshape(features.shape)
        return nn.functional.interpolate(features, size=image.shape[2:], mode="bilinear")


class Gated(nn.Conv2d):
    """pnnx converts `expand_as` only at a fixed size, and then leaves it out."""

    def __init__(self):
        super().__init__(3, 4, 1)

    def forward(self, image):
        features = super().forward(image)
        return features * features.mean((2, 3), keepdim=True).sigmoid().expand_as(features)


class ByArea(nn.Module):
    def forward(self, image):
        return image / (image.shape[2] * image.shape[3])


class Padded(nn.Module):
    def forward(self, image):
        return nn.functional.pad(image, [0, -image.shape[3] % 8, 0, -image.shape[2] % 8])


class Counting(nn.Module):
    def forward(self, image):
        height, width = int(image.shape[2]), int(image.shape[3])
        return image.flatten(2).softmax(-1).view(1, 4, height, width)


class Windows(nn.Module):
    def forward(self, image):
        return image.view(1, 4, 2, 4, 2, 4).cumsum(2).flatten(2)


class Scaling(nn.Module):
    def forward(self, image):
        return nn.functional.interpolate(image, scale_factor=0.7, mode="bilinear")


class ScalingByIntegers(nn.Module):
    def forward(self, image):
        size = [side * 7 // 10 for side in image.shape[2:]]
        return nn.functional.interpolate(image, size=size, mode="bilinear")


class RoundingUp(nn.Module):
    def forward(self, image):
        return nn.functional.max_pool2d(image, 3, 2, ceil_mode=True)


class Spectral(nn.Module):
    def forward(self, image):
        return torch.fft.irfft(torch.fft.rfft(image) * 2)


def after_convolution(last):
    return nn.Sequential(nn.Conv2d(3, 4, 1), globals()[last]())


class Audio(nn.Module):
    """With two dynamic axes, XNNPACK claims its convolution and its stack, and can compile neither."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(4, 4, 3, padding="same"), nn.Conv1d(4, 4, 1), nn.ConvTranspose1d(4, 4, 4, 2, 1)
        )

    def forward(self, sound):
        features = self.layers(sound)
        return torch.stack([features.relu(), features.exp()], -1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.RNN(4, 2, batch_first=True)

    def forward(self, steps):
        return self.memory(steps)[0]
