FROM python:3.11-slim

WORKDIR /build
COPY pyproject.toml README.md LICENSE ./
COPY conf conf
COPY src src
RUN pip install --no-cache-dir . \
    && useradd --create-home --uid 1000 fitprof \
    && install -d -o fitprof /data

# mlflow.db, the artifacts and Hydra's outputs all go to the working folder.
USER fitprof
WORKDIR /data
VOLUME /data

# For the UI, give the command: mlflow ui --host 0.0.0.0
EXPOSE 5000
CMD ["fitprof-train"]
