"""What the crop is worth to an expression model, and the speed of `facedist expression` on HD video.

    PYTHONPATH=tests python benchmarks/expression.py crops MODEL FER2013 YUNET
    PYTHONPATH=tests python benchmarks/expression.py video MODEL VIDEO YUNET

`crops` enlarges, moves, tilts and dims each test face in a frame. `video` runs the command, and then the plain loop:
detect in every whole frame, align, and classify one crop at a time. Both are timed in CPU seconds, once the libraries
are imported.
"""

import contextlib
import io
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance
from videos import scene

from facedist import load_expression_model
from facedist.cli.main import facedist
from facedist.faces.align import align
from facedist.faces.detect import import_opencv

_PLAIN_FRAMES = 60


def crops(name: str, fer2013: Path, yunet: str) -> None:
    model, chance = load_expression_model(name, "cpu", yunet), np.random.default_rng(0)
    files, right, found = sorted(fer2013.glob("test/*/*")), Counter[str](), 0
    for file in files:
        share, degrees, offset = chance.uniform(0.3, 0.6), chance.uniform(-25, 25), chance.uniform(-0.15, 0.15, 2)
        photo = ImageEnhance.Brightness(scene(file, (320, 240), share, degrees, offset)).enhance(chance.uniform(0.4, 1))
        if not (face := model.classifier.detector.find(photo)):
            continue
        found += 1
        sides = {
            "the set's own image": model.crop(file, aligned=True),
            "facedist's crop": model.crop(photo),
            "the ArcFace crop": np.asarray(align(photo, face.points, model.image_size)),
        }
        [logits] = model.classifier.source.network.run([np.stack(list(sides.values()))], flip=True)
        answers = [model.labels[place] for place in model.probabilities(logits).argmax(1)]
        right.update(side for side, answer in zip(sides, answers, strict=True) if answer == file.parent.name)
    print(f"A face was found in {found} of {len(files)} frames. Accuracy on those:")
    for side, count in right.most_common():
        print(f"  {side:<22}{count / found:.1%}")


def video(name: str, path: Path, yunet: str) -> None:
    model, cv2 = load_expression_model(name, "cpu", yunet), import_opencv()
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        facedist(["expression", name, str(path), "--detector", yunet, "--json"], standalone_mode=False)
    ours = time.process_time() - start

    capture, start = cv2.VideoCapture(str(path)), time.process_time()
    count, size = capture.get(cv2.CAP_PROP_FRAME_COUNT), (int(capture.get(3)), int(capture.get(4)))
    detector = cv2.FaceDetectorYN.create(yunet, "", size, 0.7)
    for _ in range(_PLAIN_FRAMES):
        frame = capture.read()[1]
        if (faces := detector.detect(frame)[1]) is not None:
            crop = model.cut(Image.fromarray(frame[..., ::-1]), faces[0, 4:14].reshape(5, 2))
            list(model.classifier.source.network.run([crop[None].copy()], flip=False))
    plain = (time.process_time() - start) * count / _PLAIN_FRAMES
    print(f"{count / capture.get(cv2.CAP_PROP_FPS):.0f} s at {size[0]}x{size[1]}: facedist {ours:.1f} s")
    print(f"the plain loop {plain:.0f} s, by its first {_PLAIN_FRAMES} frames")


if __name__ == "__main__":
    {"crops": crops, "video": video}[sys.argv[1]](sys.argv[2], Path(sys.argv[3]), sys.argv[4])
