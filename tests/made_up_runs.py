"""Results and run folders with chosen figures, as no short training could give them."""

import numpy as np
from sklearn.metrics import roc_auc_score

from facedist.config.loader import load_config, save_config
from facedist.results import Curves, Result, results_path, write_results
from facedist.training.history import as_line


def make_result(model="model", gap=0.4, pairs=(300, 300), **fields):
    """Genuine cosines lie `gap` above the others."""
    noise = np.random.default_rng(round(gap * 1e6))
    genuine, impostor = np.sort(noise.normal(gap, 0.13, pairs[0])), np.sort(noise.normal(0, 0.08, pairs[1]))
    thresholds = np.linspace(-0.5, 1, 301)
    far, frr = 1 - np.searchsorted(impostor, thresholds) / pairs[1], np.searchsorted(genuine, thresholds) / pairs[0]
    at, edges = np.abs(far - frr).argmin(), np.linspace(-1, 1, 101)
    counts = [np.histogram(cosines, edges)[0] for cosines in (genuine, impostor)]
    rates = {f"1e-{n}": 1 - frr[far <= 10**-n].min() if pairs[1] >= 10**n else None for n in range(1, 7)}
    defaults = {
        **dict.fromkeys(("accuracy", "precision", "recall", "f1"), 1 - far[at]),
        "model_digest": f"{model} {gap}",
        "parameters": 43_590_000,
        "gflops": 12.6,
        "benchmark": "lfw",
        "benchmark_digest": "pairs",
        "protocol": "ten folds, flip test",
        "num_pairs": sum(pairs),
        "num_genuine": pairs[0],
        "accuracy_std": 0.004,
        "threshold": thresholds[at],
        "auc": roc_auc_score(np.repeat([1, 0], pairs), np.concatenate([genuine, impostor])),
        "eer": (far[at] + frr[at]) / 2,
        "eer_threshold": thresholds[at],
        "tar_at_far": rates,
        "impostor_cosine": impostor.mean(),
        "curves": Curves(thresholds=thresholds, far=far, frr=frr, edges=edges, genuine=counts[0], impostor=counts[1]),
    }
    return Result(model=model, **defaults | fields)


def make_run(folder, losses, evaluations=(), lr=1e-3):
    """A row for each loss, at 500 images a second. An epoch is 100 steps of 50. `evaluations` are results by step."""
    folder.mkdir(parents=True)
    save_config(load_config("tiny", ["data.shards=faces", "global_batch_size=50"]), folder / "config.yaml")
    evaluations = dict(evaluations)
    with (folder / "metrics.jsonl").open("w") as file:
        for step, loss in enumerate([None, *losses]):
            rate = lr * (1 - step / (len(losses) + 1))
            row = {"step": step, "epoch": step / 100, "loss": loss, "grad_norm": loss, "skipped_steps": int(not loss)}
            row |= {"lr_backbone": rate, "lr_centers": 100 * rate, "images_per_second": 500.0 if step > 1 else 1.0}
            file.write(as_line(row | {"data_wait_fraction": 0.01, "peak_memory_gib": min(step, 3) / 2}) if step else "")
            if results := evaluations.get(step):
                write_results(results_path(folder, step), results)
                file.write(as_line({"step": step, "eval/auc": results[0].auc, "eval/center_cosine": 1 / (2 + step)}))
    return folder
