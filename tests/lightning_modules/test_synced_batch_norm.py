import copy

import torch
import torch.distributed as dist
from timm.layers import BatchNormAct2d
from torch import nn

from semiseg.training.synced_batch_norm import SyncedBatchNorm, synchronise_batch_norm


def compare_with_one_rank(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), BatchNormAct2d(4))
    for weight in whole.parameters():
        nn.init.normal_(weight)
    part = copy.deepcopy(whole)
    synchronise_batch_norm(part)
    assert isinstance(part[1], SyncedBatchNorm) and isinstance(part[3], SyncedBatchNorm)
    images, upstream = torch.randn(5, 3, 6, 6), torch.randn(5, 4, 6, 6)
    share = slice(0, 2) if rank else slice(2, 5)
    expected, actual = whole(images), part(images[share])
    expected.backward(upstream)
    actual.backward(upstream[share])
    for weight in part.parameters():
        dist.all_reduce(weight.grad)

    def results(network):
        statistics = {name: value for name, value in network.state_dict().items() if "running" in name}
        return [weight.grad for weight in network.parameters()], statistics, network.eval()(images)

    torch.testing.assert_close(actual, expected[share], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(results(part), results(whole), atol=1e-3, rtol=1e-3)
    assert part.state_dict().keys() == whole.state_dict().keys()


def test_two_unequal_ranks_normalise_as_one_does(tmp_path):
    torch.multiprocessing.spawn(compare_with_one_rank, (str(tmp_path / "store"),), nprocs=2)
