"""All that the source uses of torch exists in a CUDA build. That needs the build, and no GPU."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from kvrelay.common.transfer.channel import Channel, ChannelStore
from kvrelay.common.transfer.device import CudaDevice, nccl_version
from support.torch_uses import TorchUses

ROOT = Path(__file__).parent.parent
FOLDERS = ("common", "decode_node", "kernels", "prefill_node", "scripts")
needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")


@needs_cuda_build
def test_every_binding_exists_and_takes_our_arguments():
    stand_ins = {
        "PairGroup": dist.ProcessGroupNCCL,
        "TorchWork": dist.Work,
        "DeviceStream": torch.cuda.Stream,
    }
    checked, faults = set(), []
    for parent, _, names in (entry for folder in FOLDERS for entry in os.walk(ROOT / folder)):
        for path in (Path(parent, name) for name in names if name.endswith(".py")):
            uses = TorchUses(path.read_text(), stand_ins)
            checked |= uses.checked
            faults += [f"{path.relative_to(ROOT)}, {fault}" for fault in uses.faults]
    assert faults == []
    # One of each way in which the source reaches a binding, so that none is passed over unseen.
    assert checked >= {
        "torch.cuda.mem_get_info",
        "NCCLConfig.max_ctas",
        "ProcessGroupNCCL._allgather_base",
        "ProcessGroupNCCL.recv",
        "CUDAGraph.replay",
        "_CudaDeviceProperties.uuid",
    }


@needs_cuda_build
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the links' tests do this")
def test_a_links_store_and_options_get_as_far_as_the_search_for_a_gpu():
    store = ChannelStore(Channel("127.0.0.1", 1.0))
    with pytest.raises(ValueError, match="no GPUs found"):
        CudaDevice("cuda:0").nccl_group(store, 0, 1.0)


@needs_cuda_build
def test_nccls_version_can_be_compared():
    assert (2, 27, 0) <= nccl_version() < (3, 0, 0)


FAULTY = """
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Gone

class Link:
    def open(self, store):
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._threads = 1
        options.threads = 1
        gloo.create_device(hostname="a")
        gloo.create_device(host="a")
        self._group = gloo(store, 0, 2, options)
        gloo(store)

    def use(self, x, group: Group):
        self._group.send([x], 1, 0).wait()
        self._group.send([x], 1)
        self._group.send([x], 1, 0).join()
        group.shut()
        torch.cuda.mem_get_info(device=0)
        torch.cuda.mem_get_info(gpu=0)
        torch.cuda.gone()
        torch._scaled_mm(x, x, x, x, out_dtype=torch.bfloat16)
        torch._scaled_mm(x, x, x, x, result_dtype=torch.bfloat16)
"""


def test_each_kind_of_fault_is_found():
    faults = TorchUses(FAULTY, {"Group": dist.ProcessGroupGloo}).faults
    lines = [int(fault.split()[1].rstrip(":")) for fault in faults]
    assert lines == [4, 11, 13, 15, 19, 20, 21, 23, 24, 26], faults
