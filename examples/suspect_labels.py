"""Find mislabeled rows among those with the smallest margins. Usage: suspect_labels.py [DIRECTORY]

A moderate C keeps the model from fitting a wrong label, so a mislabeled row stays misclassified.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import svmsolve

FLIP_COUNT = 30
SUSPECT_COUNT = 40

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
output_directory.mkdir(parents=True, exist_ok=True)

# To evaluate the method, flip the labels at known indices.
digits = load_digits()
rng = np.random.default_rng(0)
flipped = rng.choice(len(digits.target), FLIP_COUNT, replace=False)
labels = digits.target.copy()
labels[flipped] = (labels[flipped] + rng.integers(1, 10, FLIP_COUNT)) % 10

model = svmsolve.SVC().fit(digits.data, labels)
suspects = model.to_frame().sort_values("margin").head(SUSPECT_COUNT)

suspects["flipped"] = suspects.index.isin(flipped)
print(suspects.round(3))
print(
    f"The list holds {SUSPECT_COUNT} rows, with {suspects.flipped.sum()} of the {FLIP_COUNT} flipped labels."
)
print("The others may be hard, and not wrong.\n")

suspect_index = suspects.index[0]
print(f"Why row {suspect_index} is not taken for a {labels[suspect_index]}:")
print(model.explain(digits.data[suspect_index], rival=labels[suspect_index]))

figure, axes = plt.subplots(SUSPECT_COUNT // 10, 10, figsize=(8, 4.8), layout="constrained")
for ax, row in zip(axes.flat, suspects.itertuples(), strict=True):
    ax.imshow(digits.images[row.Index], cmap="gray_r")
    ax.set_title(f"{row.label}, or {row.rival}?\n{'flipped' if row.flipped else 'original'}", size="small")
    ax.set_axis_off()
figure.savefig(output_directory / "suspects.png")
