from .session import Session


class Rehearsal(Session):
    pass
