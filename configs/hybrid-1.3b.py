"""A hybrid of 1.3 billion parameters, for `statelab run text --preset paper --config FILE`."""


def configure(config):
    config.task.update(context=2048, tokenizer="EleutherAI/pythia-70m", vocabulary=50_304)
    config.model.update(width=2048, layers=24, heads=16, head_size=128, mlp_ratio=3)
    config.model.update(dtype="bfloat16", remat=True)
    config.train.update(optimizer="adam", batch=256, steps=50_000, lr=4e-4, warmup=1000)
    config.train.update(b2=0.95, weight_decay=0.1, decay=0.2)
