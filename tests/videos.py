"""Photos and videos made of real faces."""

from contextlib import suppress

import numpy as np
from PIL import Image

from facedist.faces.detect import import_opencv
from facedist.inference.crops import NoFaceError


def scene(face, size=(320, 240), share=0.5, degrees=0, offset=(0, 0)):
    """A grey frame with the file `face` in it, `share` of its height across. `offset` is in shares of the frame."""
    frame = Image.new("RGB", size, (110, 110, 110))
    if face:
        side = round(share * size[1])
        picture = Image.open(face).convert("RGBA").resize((side, side), Image.Resampling.BICUBIC)
        picture = picture.rotate(degrees, Image.Resampling.BICUBIC, expand=True)
        corner = (np.multiply(size, np.add(offset, 0.5)) - np.divide(picture.size, 2)).astype(int).tolist()
        frame.paste(picture, corner, picture)
    return frame


def write_frames(path, frames, fps=10, codec="mp4v"):
    cv2, writer = import_opencv(), None
    for frame in frames:
        writer = writer or cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), fps, frame.size)
        writer.write(cv2.cvtColor(np.asarray(frame), cv2.COLOR_RGB2BGR))
    writer.release()
    return path


def write_video(path, parts, size=(320, 240), fps=10, codec="mp4v"):
    """`parts` are pairs of a face's file, or None, and its seconds."""
    frames = (frame for face, seconds in parts for frame in [scene(face, size)] * round(seconds * fps))
    return write_frames(path, frames, fps, codec)


def clear_faces(model, fer2013, expression, count):
    """Of the first test faces with that label, those that the model reads so most surely in a frame."""
    shares = {}
    for path in sorted((fer2013 / "test" / expression).iterdir())[: max(30, 3 * count)]:
        with suppress(NoFaceError):
            shares[path] = min(model.read(scene(path, share=share)).probabilities[expression] for share in (0.5, 0.45))
    return sorted(shares, key=shares.get, reverse=True)[:count]
