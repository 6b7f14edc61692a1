"""What ten times the classes cost `icon train`: 10,000 of five rows, against 1,000. It takes about ten minutes.

Each large run is compared with the small runs on either side of it, since a machine's speed drifts.
"""

from statistics import mean

from training_scale import measured

SMALL, LARGE, ROUNDS = "5000:1000:1:512", "50000:10000:1:512", 4

if __name__ == "__main__":
    before, ratios = [measured(SMALL), measured(SMALL)], []
    for _ in range(ROUNDS):
        large, after = measured(LARGE), [measured(SMALL), measured(SMALL)]
        ratios.append(large / mean(before + after))
        before = after
    print(f"Ten times the classes cost {mean(ratios):.1f} times as much, from {min(ratios):.1f} to {max(ratios):.1f}.")
