command: [python, train.py]
env: {STEPS: "3"}
checkpoint: {dir: out}
