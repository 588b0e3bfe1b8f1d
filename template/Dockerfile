FROM rust:1.95-bookworm AS build
WORKDIR /src/{{ project-name }}
COPY . .
{%- if remuda contains "://" %}
RUN cargo build --release
{%- else %}
RUN --mount=type=bind,from=remuda,target={{ remuda }} cargo build --release
{%- endif %}

FROM debian:bookworm-slim
COPY --from=build /src/{{ project-name }}/target/release/{{ project-name }} /operator
USER 65532:65532
ENTRYPOINT ["/operator"]
