"""A party's policy as it is now. A changed file applies from the next request on."""

import logging
import threading
import time
from pathlib import Path

from unpooled.protocol.errors import SettingsError
from unpooled.runtime import log
from unpooled_worker.disclosure.policy import Policy
from unpooled_worker.storage.page_files import stamp

from .audit import AuditLog
from .kinds import KINDS

_SETTLE_SECONDS = 0.2  # a file that is still being saved may lack its last rules


class PolicyFile:
    def __init__(self, setting: str) -> None:
        self._setting, self._lock = setting, threading.Lock()
        self._stamp = self._look()
        self.policy = self._load()

    def _look(self) -> tuple[int, ...] | None:
        try:
            return None if self._setting.lower() in ("strict", "open") else stamp(Path(self._setting))
        except OSError:
            return ()

    def _load(self) -> Policy:
        policy = Policy.load(self._setting, KINDS)
        if policy.retired:
            log("retired policy keys", logging.WARNING, keys=sorted(policy.retired))
        return policy

    def current(self, audit: AuditLog, party: str) -> Policy:
        with self._lock:
            if (now := self._look()) != self._stamp:
                time.sleep(_SETTLE_SECONDS)
                try:
                    policy = self._load()
                except SettingsError as error:  # it names a path, so it stays here
                    log("cannot read the policy", logging.ERROR, error=error)
                    raise SettingsError(
                        "its policy file was changed, and cannot be read; its log says why"
                    ) from None
                if self._look() != now:
                    raise SettingsError("its policy file is being changed; ask again")
                if policy != self.policy:
                    audit.write("policy", party=party, policy=policy.model_dump(mode="json"))
                self.policy, self._stamp = policy, now
            return self.policy
