import os
import random
import sys

LEVEL = 100
env_id, *seeds = sys.argv[1:]
for seed in seeds:
    rng = random.Random(f"{env_id} {seed}")
    level = float(os.environ["SCALE"]) * (LEVEL if env_id == "A" else 100) + rng.gauss(0, 1)
    folder = os.environ["CURVEDIFF_RUN_DIR"]
    folder += f"/seed-{seed}" if folder.endswith(".batch") else ""
    with open(folder + "/metrics.csv", "w") as log:
        print("step,score,loss", file=log)
        for t in range(1, 21):
            score = level * min(1, t / 5) + rng.gauss(0, 0.1)
            print(f"{1000 * t},{score:.3f},{1 + 1 / t + rng.gauss(0, 0.01):.4f}", file=log)
