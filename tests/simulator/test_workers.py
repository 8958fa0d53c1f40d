"""Threads, processes and kernels."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import torch
from torch.utils.data import DataLoader, TensorDataset

import gpukit


def device_of_a_sum(*_):
    return str((torch.ones(1, device="cuda") + 1).device)


def test_new_threads_and_tasks(gpu):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(device_of_a_sum()))
    thread.start()
    thread.join()
    assert [*seen, asyncio.run(asyncio.to_thread(device_of_a_sum))] == ["cuda:0", "cuda:0"]


def test_pools_older_than_the_simulation_join_it_and_leave_it():
    with ThreadPoolExecutor(1) as executor, ThreadPool(1) as pool:
        executor.submit(int).result()
        with gpukit.simulate():
            assert executor.submit(device_of_a_sum).result() == "cuda:0"
            assert pool.map(device_of_a_sum, [1]) == [pool.apply(device_of_a_sum)] == ["cuda:0"]
            survivor = torch.ones(1, device="cuda")
        assert executor.submit(lambda: (survivor + torch.ones(1)).numpy().tolist()).result() == [2]


def test_each_thread_has_its_own_current_gpu(gpu):
    torch.cuda.set_device(1)
    with ThreadPoolExecutor(1) as executor:
        assert (executor.submit(device_of_a_sum).result(), device_of_a_sum()) == ("cuda:0", "cuda:1")


def test_cells_on_an_older_thread_see_the_simulation(shell):
    started = threading.Event()

    def subshell():
        started.wait()
        shell.run_cell("import torch; device = str(torch.ones(1, device='cuda').device)", silent=True)

    thread = threading.Thread(target=subshell)
    thread.start()
    with gpukit.simulate():
        started.set()
        thread.join()
    assert shell.user_ns["device"] == "cuda:0"


def test_spawned_workers_use_the_gpu_and_send_its_tensors_back(gpu):
    dataset = TensorDataset(torch.arange(4.0, device="cuda:1"), torch.arange(4))
    batches = list(DataLoader(dataset, batch_size=2, num_workers=1, multiprocessing_context="spawn"))
    assert [(str(a.device), str(b.device), a.tolist()) for a, b in batches] == [
        ("cuda:1", "cpu", [0, 1]),
        ("cuda:1", "cpu", [2, 3]),
    ]
    assert dataset.tensors[0].get_device() == 1
