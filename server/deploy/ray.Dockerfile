# The image for rayjob.yaml. From the repository's root:
#   docker build -f server/deploy/ray.Dockerfile -t wdcp-ray:0.2.0 .
FROM rayproject/ray:2.61.0-py311-cpu
WORKDIR /home/ray/source
COPY --chown=ray pyproject.toml README.md LICENSE ./
COPY --chown=ray wdcp wdcp
COPY --chown=ray server/wdcp_server server/wdcp_server
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch==2.13.0 \
    && pip install --no-cache-dir ".[ray]"
WORKDIR /home/ray
COPY --chown=ray examples/ray_train.py /home/ray/ray_train.py
