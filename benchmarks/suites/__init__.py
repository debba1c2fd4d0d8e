"""The suites by name. Each one's docstring is its line in the help."""

from benchmarks.suites import (
    accuracy,
    cache,
    host,
    prepare,
    products,
    scaling,
    soak,
    sweep,
    training,
    workloads,
)

SUITES = {
    "products": products.run,
    "small": workloads.small,
    "host": host.run,
    "scaling": scaling.run,
    "hetero": workloads.hetero,
    "temporal": workloads.temporal,
    "weighted": workloads.weighted,
    "link": workloads.link,
    "training": training.run,
    "accuracy": accuracy.run,
    "prepare": prepare.run,
    "cache": cache.run,
    "soak": soak.run,
    "sweep": sweep.run,
}
