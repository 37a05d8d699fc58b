"""Images that belong to no class of photographs: noise, dark frames and pages of text."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

PAGE_SIDE = 600


def create_noise_images(side, rng):
    shape = (side, side)
    arrays = [rng.uniform(0, 256, shape), rng.uniform(0, 256, (*shape, 3)), rng.normal(128, 30, shape)]
    return [_convert_to_image(array) for array in arrays]


def create_dark_frames(side, rng):
    """Sensor noise near black, at three levels. The last frame is JPEG-compressed."""
    frames = [_convert_to_image(rng.normal(mean, sd, (side, side))) for mean, sd in ((3, 1), (8, 3), (6, 2))]
    buffer = io.BytesIO()
    frames[-1].save(buffer, "JPEG", quality=85)
    return [*frames[:-1], Image.open(buffer).copy()]


def create_text_pages(side, rng):
    pages = []
    for font_size in (14, 20, 26):
        page = Image.new("L", (PAGE_SIDE, PAGE_SIDE), 250)
        draw, font = ImageDraw.Draw(page), ImageFont.load_default(font_size)
        for top in range(30, PAGE_SIDE - 30, int(1.4 * font_size)):
            word_lengths = rng.integers(2, 9, 190 // font_size)
            words = ["".join(rng.choice(list("etaoinshrdlucmfwyp"), length)) for length in word_lengths]
            draw.text((30, top), " ".join(words), fill=10, font=font)
        pages.append(page.resize((side, side)))
    return pages


GENERATORS = {"noise": create_noise_images, "dark frames": create_dark_frames, "text": create_text_pages}


def _convert_to_image(array):
    return Image.fromarray(np.clip(array, 0, 255).astype(np.uint8))
