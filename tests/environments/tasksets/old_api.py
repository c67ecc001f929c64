import verifiers as vf


def load_environment():
    return vf.SingleTurnEnv()
