# Each worker sees every GPU, and takes the first that is free. Set WORKERS to no more than there are GPUs.
# The host needs the NVIDIA Container Toolkit. In this folder:
#
#     docker compose -f compose.yaml -f compose.cuda.yaml up --build --detach

services:
  worker:
    build:
      args:
        TORCH_INDEX: https://pypi.org/simple
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
