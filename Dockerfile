FROM python:3.13-slim AS build
COPY pyproject.toml constraints.txt README.md /source/
COPY src /source/src
ARG EXTRAS=temporal,redis,memory
RUN python -m venv /opt/reinlog && /opt/reinlog/bin/pip install --no-cache-dir -c /source/constraints.txt "/source[$EXTRAS]"

FROM python:3.13-slim
COPY --from=build /opt/reinlog /opt/reinlog
RUN useradd --create-home reinlog && install -d -o reinlog /workspaces
USER reinlog
WORKDIR /home/reinlog
ENV PATH=/opt/reinlog/bin:$PATH
ENTRYPOINT ["reinlog"]
CMD ["serve", "--host", "0.0.0.0"]
