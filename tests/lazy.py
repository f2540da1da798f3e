"""A dataset that gives one record at a time, as one that reads files does."""


class Lazy:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, position):
        return self.x[position], self.y[position]
