# A tracker, three parties and an analyst on one machine, under mutual TLS. See docs/deploy.md.
name: unpooled-trial

x-common: &common
  image: ${IMAGE:-unpooled}
  stop_grace_period: 15s
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-client: &client
  FEDERATED_SERVER_ADDRESS: tracker:9091
  FEDERATED_CLIENT_KEY_PATH: /run/secrets/key
  FEDERATED_CLIENT_CERT_PATH: /run/secrets/certificate
  FEDERATED_SERVER_CERT_PATH: /run/secrets/authority
  FEDERATED_PROXY: none

x-party: &party
  <<: *common
  command: worker
  restart: unless-stopped
  tmpfs: ["/tmp:mode=1777"]
  environment:
    <<: *client
    FEDERATED_DATA: patients=/data

services:
  tracker:
    <<: *common
    command: tracker
    restart: unless-stopped
    environment:
      FEDERATED_SERVER_ADDRESS: 0.0.0.0:9091
      FEDERATED_WORLD_SIZE: 3
      FEDERATED_SERVER_KEY_PATH: /run/secrets/key
      FEDERATED_SERVER_CERT_PATH: /run/secrets/certificate
      FEDERATED_CLIENT_CERT_PATH: /run/secrets/authority
    secrets:
      - authority
      - {source: tracker-key, target: key}
      - {source: tracker-certificate, target: certificate}
  north:
    <<: *party
    volumes: ["${DATA:?the folder with north, south and west}/north:/data:ro", "north:/var/lib/unpooled"]
    secrets:
      - authority
      - {source: north-key, target: key}
      - {source: north-certificate, target: certificate}
  south:
    <<: *party
    volumes: ["${DATA}/south:/data:ro", "south:/var/lib/unpooled"]
    secrets:
      - authority
      - {source: south-key, target: key}
      - {source: south-certificate, target: certificate}
  west:
    <<: *party
    volumes: ["${DATA}/west:/data:ro", "west:/var/lib/unpooled"]
    secrets:
      - authority
      - {source: west-key, target: key}
      - {source: west-certificate, target: certificate}
  analyst:
    <<: *common
    profiles: [analyst]
    environment: *client
    tmpfs: ["/tmp:mode=1777"]
    # The analyst's own folder, for study files and results.
    user: ${ANALYST:-65532}
    working_dir: /work
    volumes: ["${WORK:?the analyst's folder}:/work"]
    secrets:
      - authority
      - {source: analyst-key, target: key}
      - {source: analyst-certificate, target: certificate}

networks:
  default: {internal: true}

volumes:
  north:
  south:
  west:

secrets:
  authority: {file: "${KEYS:?the folder from unpooled certs trial}/tracker/authority.pem"}
  tracker-key: {file: "${KEYS}/tracker/key.pem"}
  tracker-certificate: {file: "${KEYS}/tracker/certificate.pem"}
  north-key: {file: "${KEYS}/north/key.pem"}
  north-certificate: {file: "${KEYS}/north/certificate.pem"}
  south-key: {file: "${KEYS}/south/key.pem"}
  south-certificate: {file: "${KEYS}/south/certificate.pem"}
  west-key: {file: "${KEYS}/west/key.pem"}
  west-certificate: {file: "${KEYS}/west/certificate.pem"}
  analyst-key: {file: "${KEYS}/analyst/key.pem"}
  analyst-certificate: {file: "${KEYS}/analyst/certificate.pem"}
