# The daemon and its tools. From the checkout's root:
#   docker build -f deploy/docker/Dockerfile -t gpumemd:0.1.0 .
FROM debian:12-slim AS build
# The GPUs that `gpumemctl bench` gets code for. The daemon itself serves any.
ARG CUDAARCHS=portable
COPY . /source
RUN /source/deploy/docker/stage.sh /stage

FROM debian:12-slim
COPY --from=build /stage/packages /usr/local/share/gpumemd/packages
RUN apt-get update \
    && xargs -a /usr/local/share/gpumemd/packages apt-get install -y --no-install-recommends \
    && rm -rf /var/lib/apt/lists/*
# The driver's own libraries come from the node, through NVIDIA's container runtime.
COPY --from=build /stage/root /usr/local
RUN ldconfig \
    && useradd --uid 19464 --user-group --no-create-home --shell /usr/sbin/nologin gpumemd \
    && install -d -o gpumemd -g gpumemd /run/gpumemd
USER 19464:19464
ENV GPUMEMD_DIR=/run/gpumemd
CMD ["gpumemd"]
