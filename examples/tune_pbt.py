"""Population-based training finds a schedule for a learning rate, where no fixed rate does as well.

The gradients are noisy. So a high rate is quick at first and then only jitters, and a low one never arrives.
"""

import random
import tempfile

from skate import tune
from skate.tune.schedulers import PopulationBasedTraining

RATES = {"rate": tune.loguniform(1e-4, 1)}


class NoisyBowl(tune.Trainable):
    def setup(self, config):
        self.weights = [100.0] * 50

    def step(self):
        noise = random.Random(self.iteration)
        for _ in range(5):
            self.weights = [weight - self.config["rate"] * noise.gauss(weight, 1) for weight in self.weights]
        return {"loss": sum(weight**2 for weight in self.weights) / len(self.weights)}

    def save_checkpoint(self, checkpoint_dir):
        return {"weights": self.weights}

    def load_checkpoint(self, checkpoint):
        self.weights = checkpoint["weights"]


def best_of_population(storage, scheduler):
    results = tune.Tuner(
        NoisyBowl,
        param_space={"rate": tune.grid_search([0.003, 0.01, 0.03, 0.1, 0.3, 0.9])},
        tune_config=tune.TuneConfig(metric="loss", mode="min", scheduler=scheduler, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=storage, stop={"training_iteration": 30}, verbose=1),
    ).fit()
    return results.get_best_result()


population = PopulationBasedTraining(
    "training_iteration",
    perturbation_interval=2,
    hyperparam_mutations=RATES,
    perturbation_factors=(0.3, 0.7),
    quantile_fraction=0.5,
    synch=True,
    seed=0,
)
with tempfile.TemporaryDirectory() as storage:
    fixed, evolved = best_of_population(storage, None), best_of_population(storage, population)
print(f"The best fixed rate, {fixed.config['rate']}, reaches a loss of {fixed.metrics['loss']:.4f}")
print(
    f"Population-based training reaches {evolved.metrics['loss']:.4f}, ending at a rate of {evolved.config['rate']:.4f}"
)
