# From the repository's root: docker build -f docker/Dockerfile -t slidegrade .
FROM mambaorg/micromamba:2-debian13-slim AS build
USER root
# omero-py needs Ice 3.6, which has no wheel on PyPI and no build for a Python after 3.12.
RUN micromamba create --yes --prefix /opt/slidegrade --channel conda-forge python=3.12 pip zeroc-ice=3.6.5
COPY . /source
RUN /opt/slidegrade/bin/pip install --no-cache-dir "/source[omero,server,cluster]"

FROM debian:13-slim
RUN useradd --uid 10001 --create-home slidegrade \
    && install --directory --owner slidegrade --mode 700 /var/lib/slidegrade
COPY --from=build /opt/slidegrade /opt/slidegrade
ENV PATH=/opt/slidegrade/bin:$PATH LANG=C.UTF-8
USER 10001
VOLUME /var/lib/slidegrade
EXPOSE 8642
HEALTHCHECK --interval=30s --timeout=10s --start-period=60s \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8642/health')"]
ENTRYPOINT ["slidegrade"]
CMD ["serve", "--config", "/etc/slidegrade/slidegrade.toml"]
