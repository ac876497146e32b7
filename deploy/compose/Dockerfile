FROM rust:1.95-bookworm AS build
COPY . /src
RUN cargo install --locked --profile packaging --path /src --root /out

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libssl3 && rm -rf /var/lib/apt/lists/*
COPY --from=build /out/bin/ /usr/local/bin/
