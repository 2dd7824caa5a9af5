# One image for the tracker, a party and the analyst's commands. Build it from the project's root.
# The base needs a shell, and Python 3.15 or later with its venv module.
ARG BASE=python:3.15-slim

FROM ${BASE} AS build
ARG EXTRAS=""
ARG PIP_OPTIONS=""
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/unpooled \
 && /opt/unpooled/bin/pip install --no-cache-dir ${PIP_OPTIONS} -c constraints.txt ".${EXTRAS:+[$EXTRAS]}" \
 && /opt/unpooled/bin/python -P -m unpooled_worker.precompile

FROM ${BASE}
COPY --from=build /opt/unpooled /opt/unpooled
# A new volume takes its owner from this folder.
RUN install -d -o 65532 -g 65532 -m 700 /var/lib/unpooled
ENV PATH=/opt/unpooled/bin:$PATH \
    FEDERATED_CACHE_DIR=/var/lib/unpooled/cache \
    FEDERATED_AUDIT_PATH=/var/lib/unpooled/audit.jsonl \
    FEDERATED_PULSE_PATH=/tmp/pulse
USER 65532:65532
# Only a worker has a pulse.
HEALTHCHECK --interval=30s --timeout=20s --start-period=60s \
    CMD if [ -e "$FEDERATED_PULSE_PATH" ]; then unpooled pulse; else unpooled health; fi
ENTRYPOINT ["unpooled"]
