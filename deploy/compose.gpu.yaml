# Gives each rank of each worker an NVIDIA GPU of its own, and what NCCL and RDMA need:
#
#     docker compose -f compose.yaml -f compose.gpu.yaml up --build --wait
x-image: &image
  image: baton:cuda

x-worker: &worker
  <<: *image
  environment:
    # The memory of a GPU is not divided, and its worker waits for no other.
    BATON_DEVICE: cuda
    BATON_LOCAL_WORKERS: 1
    BATON_TURN_FILE: ""
    CUDA_DEVICE_ORDER: PCI_BUS_ID
  # With `count: 1` every replica would get the same GPU, and could not map its peers' memory.
  # So each sees them all, and claims free ones by locks in /locks.
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }
  # The host's shared memory and process ids, by which UCX and NCCL use NVLink or PCIe, not TCP.
  ipc: host
  pid: host
  # RDMA pins the memory that it moves.
  ulimits:
    memlock: -1
  # The RDMA devices. Under `devices`, they would stop a machine that has none from starting.
  volumes:
    - /dev/infiniband:/dev/infiniband
  device_cgroup_rules: ["c 231:* rw"]

services:
  router:
    <<: *image
    build:
      target: cuda
  tokenizer: *image
  prefill: *worker
  decode: *worker
  redis: *image
