# Unbuilt: this file has been linted, but no Docker engine has run it.
#
#   docker build -t pptrain .
#   docker run --gpus all --shm-size=2g --stop-timeout=300 -e HF_TOKEN -v "$PWD:/job" pptrain job.toml
#
# The bundle needs Open MPI 4, and the tokenizer PCRE2 10.40, which Ubuntu 24.04 has.
FROM nvidia/cuda:12.9.1-devel-ubuntu24.04 AS build
WORKDIR /source
COPY . .
RUN PPTRAIN_CUDA=ON PPTRAIN_TOOLCHAIN=system tools/bundle /opt/pptrain

FROM nvidia/cuda:12.9.1-runtime-ubuntu24.04
# Ubuntu's archive keeps only the newest version of a package.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates iproute2 openssh-client procps python3 python3-jinja2 rclone \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/pptrain /opt/pptrain
ENV PATH=/opt/pptrain/bin:$PATH HF_HOME=/job/huggingface
WORKDIR /job
# `docker stop` sends it SIGTERM, which it turns into a save.
ENTRYPOINT ["/opt/pptrain/launch/run"]
