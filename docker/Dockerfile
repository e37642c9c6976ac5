# From the repository's root: docker build -f docker/Dockerfile -t facedist .
# docs/clusters.md describes its use with Docker and Apptainer.
FROM python:3.14-slim

COPY docker/install.sh /src/docker/
RUN /src/docker/install.sh system

COPY pyproject.toml README.md LICENSE /src/
COPY configs /src/configs
COPY facedist /src/facedist
RUN /src/docker/install.sh python

ENV PATH=/opt/facedist/bin:$PATH \
    LANG=C.UTF-8 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /data
ENTRYPOINT ["facedist"]
