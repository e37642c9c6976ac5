"""Cartoon faces, for trying facedist without anyone's photographs.

A person fixes shapes and colours. Each picture of them varies the pose, light, background and expression.
"""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from facedist.seeding import derive_seed

SIZE = 112


def draw_face(person: int, picture: int) -> Image.Image:
    own = np.random.default_rng(derive_seed("person", person))
    now = np.random.default_rng(derive_seed("picture", person, picture))
    skin = own.uniform(0.45, 1) * own.uniform((225, 170, 130), (255, 215, 190))
    hair, iris, lips = (
        own.uniform(0, (210, 170, 150)),
        own.uniform(20, 190, 3),
        own.uniform((120, 20, 30), (220, 90, 110)),
    )
    width, height, fringe, mane = own.uniform((27, 38, 18, 4), (41, 50, 38, 36))
    eye_gap, eye, brow, nose, mouth = own.uniform((12, 4, 1, 3, 7), (21, 8, 4, 8, 18))

    image = Image.fromarray(now.integers(0, 256, (3, 3, 3), np.uint8)).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(image)

    def oval(x: float, y: float, half_width: float, half_height: float, colour: np.typing.ArrayLike) -> None:
        box = (x - half_width, y - half_height, x + half_width, y + half_height)
        pen.ellipse(box, fill=tuple(np.asarray(colour, dtype=int).tolist()))

    centre = SIZE / 2 + now.uniform(-4, 4)  # the features move as the head turns
    oval(56, 30 + mane / 2, width + 6, 24 + mane / 2, hair)
    oval(56, 60, width, height, skin)
    oval(56, fringe / 2 + 6, width * 0.8, fringe / 2, hair)
    for side in (-1, 1):
        oval(centre + side * eye_gap, 53, eye, eye * 0.6, (245, 245, 245))
        oval(centre + side * eye_gap, 53, eye * 0.5, eye * 0.5, iris)
        oval(centre + side * eye_gap, 49 - eye, eye + 2, brow, hair * 0.6)
    oval(centre, 71, nose, nose * 0.8, skin * 0.8)
    oval(centre, 89, mouth, now.uniform(2, 6), lips)

    shift: Any = tuple(now.uniform(-3, 3, 2))  # Pillow's stubs allow only whole pixels
    image = image.rotate(now.uniform(-8, 8), Image.Resampling.BILINEAR, translate=shift, fillcolor=(128, 128, 128))
    light = now.uniform(0.6, 1.15) * now.uniform(0.94, 1.06, 3)
    return Image.fromarray(
        (np.asarray(image) * light + now.normal(0, 4, (SIZE, SIZE, 1))).clip(0, 255).astype(np.uint8)
    )


def _name(person: int) -> str:
    return f"synthetic_{person:04d}"


def write_people(folder: Path, people: range, pictures: int) -> None:
    """A folder for each person, with files named as in LFW."""
    for person in people:
        (folder / _name(person)).mkdir(parents=True)
        for picture in range(1, pictures + 1):
            draw_face(person, picture).save(folder / _name(person) / f"{_name(person)}_{picture:04d}.jpg", quality=90)


def write_pairs(path: Path, people: range, pictures: int) -> None:
    """A pair list in LFW's format, with as many pairs of one person as of two."""
    same, different = [], []
    for place, person in enumerate(people):
        for picture in range(1, pictures):
            other = people[(place + picture) % len(people)]
            same.append(f"{_name(person)}\t{picture}\t{picture + 1}")
            different.append(f"{_name(person)}\t{picture}\t{_name(other)}\t{picture + 1}")
    path.write_text("\n".join([str(len(same)), *same, *different]) + "\n")
