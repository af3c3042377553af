"""Plots the curves that `train.py --curve` has written, and prints their means. It needs matplotlib.

python3 examples/train/plot.py curves.jsonl curves.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

runs = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines() if line.strip()]
# Runs are evaluated at the ends of their steps, so their curves are read off at the same numbers of tokens.
tokens = np.linspace(0, min(run["points"][-1][0] for run in runs), 5)
figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
print("tokens", *(f"{it:.0f}" for it in tokens), sep="\t")
for method, label, colour in ("tree", "Tree-GRPO", "#1b7837"), ("flat", "Flat GRPO", "#762a83"):
    curves = [np.transpose(run["points"]) for run in runs if run["method"] == method]
    if not curves:
        continue
    for curve in curves:
        axes.plot(*curve, color=colour, alpha=0.35, linewidth=1, marker=".")
    rewards = np.array([np.interp(tokens, *curve) for curve in curves])
    axes.plot(tokens, rewards.mean(0), color=colour, linewidth=2.5, label=f"{label}, mean of {len(curves)}")
    print(method, *(f"{it.mean():.2f} ({it.min():.2f} to {it.max():.2f})" for it in rewards.T), sep="\t")
axes.set(xlabel="Tokens generated for training", ylabel="Reward on held-out tasks", ylim=(0, 1.02))
axes.legend(loc="lower right", frameon=False)
figure.savefig(sys.argv[2], dpi=110)
