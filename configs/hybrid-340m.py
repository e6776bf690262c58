"""A hybrid of 344 million parameters, for `statelab run text --preset paper --config FILE`."""


def configure(config):
    config.task.update(context=2048, tokenizer="EleutherAI/pythia-70m", vocabulary=50_304)
    config.model.update(width=1152, layers=16, heads=9, head_size=128, mlp_ratio=3)
    config.model.update(dtype="bfloat16", remat=True)
    config.train.update(optimizer="adam", batch=256, steps=20_000, lr=1e-3, warmup=1000)
    config.train.update(b2=0.95, weight_decay=0.1, decay=0.2)
