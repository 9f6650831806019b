import numpy as np
from PIL import Image


def save_images(folder, count=3):
    folder.mkdir()
    for index in range(count):
        pixels = np.random.RandomState(index).randint(256, size=(5, 7, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((90, 70), Image.BILINEAR).save(folder / f"{index}.png")
    return sorted(folder.iterdir())
