name: omero

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  contract:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      COMPOSE_FILE: docker/compose.yaml
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - name: Choose passwords
        run: |
          for name in DATABASE_PASSWORD OMERO_ROOT_PASSWORD SLIDEGRADE_OMERO_PASSWORD; do
            password=$(openssl rand -hex 24)
            echo "::add-mask::$password"
            echo "$name=$password" >> "$GITHUB_ENV"
          done
      - run: docker compose up --build --detach --wait
      - run: make .venv-omero/installed
      - name: Wait for OMERO
        run: .venv-omero/bin/omero login --server localhost --user root --password "$OMERO_ROOT_PASSWORD" --retry 300
      - name: Run the contract suite on the real server
        run: SLIDEGRADE_TEST_OMERO_ROOT_PASSWORD="$OMERO_ROOT_PASSWORD" .venv-omero/bin/pytest -m omero tests/integration/omero
        env:
          SLIDEGRADE_TEST_OMERO: localhost:4064
      - name: Run a mounted script on an image that the suite left
        run: |
          .venv-omero/bin/omero login --server localhost --user root --password "$OMERO_ROOT_PASSWORD"
          image=$(.venv-omero/bin/omero hql --quiet --all --style plain "select max(id) from Image" | cut -d, -f2)
          .venv-omero/bin/omero script launch /omero/slidegrade/Grading_Status.py Data_Type=Image "IDs=$image" | tee status.txt
          grep "Open in slidegrade" status.txt
      - if: failure()
        run: docker compose logs
