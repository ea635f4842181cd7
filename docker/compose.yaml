# OMERO with slidegrade in its script menu. The three passwords come from the environment or from docker/.env.
name: slidegrade

services:
  database:
    image: postgres:16
    restart: unless-stopped
    environment:
      POSTGRES_USER: omero
      POSTGRES_DB: omero
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?choose a password for the database}
    networks: [database]
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=omero]
      interval: 5s
      retries: 30

  omeroserver:
    image: openmicroscopy/omero-server:5
    restart: unless-stopped
    depends_on:
      database: {condition: service_healthy}
    environment:
      CONFIG_omero_db_host: database
      CONFIG_omero_db_name: omero
      CONFIG_omero_db_user: omero
      CONFIG_omero_db_pass: ${DATABASE_PASSWORD:?choose a password for the database}
      CONFIG_omero_upgrades_url: ""
      ROOTPASS: ${OMERO_ROOT_PASSWORD:?choose a password for OMERO's root}
    networks: [default, database]
    ports: ["127.0.0.1:4064:4064"]
    ulimits:
      nofile: {soft: 8192, hard: 65536}
    volumes:
      - omero:/OMERO
      # One by one, because OMERO would put every other file of that folder into the menu too.
      - ../omero_scripts/Grade_Slides.py:/opt/omero/server/OMERO.server/lib/scripts/omero/slidegrade/Grade_Slides.py:ro
      - ../omero_scripts/Grading_Status.py:/opt/omero/server/OMERO.server/lib/scripts/omero/slidegrade/Grading_Status.py:ro
      - ../omero_scripts/Remove_Predictions.py:/opt/omero/server/OMERO.server/lib/scripts/omero/slidegrade/Remove_Predictions.py:ro
      - ./slidegrade.url:/opt/omero/server/OMERO.server/etc/slidegrade.url:ro

  omeroweb:
    image: openmicroscopy/omero-web-standalone:5
    restart: unless-stopped
    depends_on: [omeroserver]
    environment:
      OMEROHOST: omeroserver
      CONFIG_omero_web_upgrades_url: ""
    ports: ["127.0.0.1:4080:4080"]

  slidegrade:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    restart: unless-stopped
    depends_on: [omeroserver]
    init: true
    stop_grace_period: 30s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    secrets: [service_password]
    ports: ["127.0.0.1:8642:8642"]
    volumes:
      - slidegrade:/var/lib/slidegrade
      - ./slidegrade.toml:/etc/slidegrade/slidegrade.toml:ro

secrets:
  service_password:
    environment: SLIDEGRADE_OMERO_PASSWORD

networks:
  database:
    internal: true

volumes:
  database:
  omero:
  slidegrade:
