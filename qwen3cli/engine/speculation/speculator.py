class Speculator:
    def draft(self, g, most):
        return []

    def remember(self, g, ids, logits):
        pass

    def learn(self, g):
        pass
