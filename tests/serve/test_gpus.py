"""The paths that need a real GPU. One is enough."""

import httpx
import pytest

from skate import serve

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_gpu")]


@serve.deployment
class Scale:
    def __init__(self, factor):
        import torch

        self.factor = torch.tensor(factor, device="cuda")

    @serve.batch(max_batch_size=4)
    async def times(self, numbers):
        return (self.factor * self.factor.new_tensor(numbers)).tolist()

    async def __call__(self, request):
        return await self.times(await request.json())


@pytest.mark.parametrize(("replicas", "share"), [(1, 1), (2, 0.25)])
def test_replicas_answer_from_a_gpu_and_are_updated_on_it(replicas, share):
    on_gpu = Scale.options(num_replicas=replicas, ray_actor_options={"num_gpus": share})
    try:
        for factor in (2, 3):
            handle = serve.run(on_gpu.bind(factor), port=0)
            assert httpx.post(serve.get_url(), json=7).json() == 7 * factor
            assert [reply.result() for reply in [handle.times.remote(n) for n in (1, 2)]] == [factor, 2 * factor]
    finally:
        serve.shutdown()
