from pydantic import ByteSize, Field, FilePath

from unpooled.settings import ServiceSettings, Settings, WorldSize


class TrackerSettings(Settings, ServiceSettings):
    own_key = "server_key_path"

    world_size: WorldSize = Field(description="The number of parties.")
    server_key_path: FilePath | None = Field(None, description="The tracker's private key.")
    buffer_limit: ByteSize = Field(
        ByteSize(8 << 30), gt=0, description="The most bytes of XGBoost's messages to hold at once."
    )
