# The example Job's image. From the checkout's root, after ./dev wheel:
#   docker build -f deploy/kubernetes/Dockerfile -t gpumemd-example:0.1.0 .
FROM python:3.12-slim
COPY dist/*.whl /tmp/wheels/
RUN pip install --no-cache-dir /tmp/wheels/*.whl numpy torch==2.16.0
COPY deploy/kubernetes/train.py /opt/example/train.py
USER 1000:1000
