# One image for all four services. Build it from the repository's root:
#
#     docker build -f deploy/Dockerfile -t baton .
FROM python:3.11-bookworm AS build
RUN python -m venv /opt/baton
RUN /opt/baton/bin/pip install --no-cache-dir torch==2.13.0+cpu --index-url https://download.pytorch.org/whl/cpu
COPY . /source
RUN /opt/baton/bin/pip install --no-cache-dir /source

FROM python:3.11-slim-bookworm
RUN useradd --create-home baton && install -d -o baton /home/baton/.cache
COPY --from=build /opt/baton /opt/baton
ENV PATH=/opt/baton/bin:$PATH
USER baton
EXPOSE 30000 30001
ENTRYPOINT ["baton"]
CMD ["--help"]
