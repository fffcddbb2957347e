"""One of two training processes: `python distributed.py FOLDER RANK IS_FUSED`."""

import os
import sys

import torch

from ckbuilder.torch import report

if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, batches = torch.load(f"{folder}/start.pt", weights_only=False)
    assert repr(model[0]).startswith("ckbuilder.")
    parallel, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.5)
    for batch in batches:
        optimizer.zero_grad()
        parallel(batch[rank]).square().mean().backward()
        optimizer.step()
    assert ("fused" in {each.status for each in report(model)}) == (sys.argv[3] == "True")
    torch.save(model.state_dict(), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()
