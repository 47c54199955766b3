"""What every kind of seed has: its world, and a way to run its users."""


class Scenario:
    def __init__(self, world):
        self.world, self.scheduler, self.random = world, world.scheduler, world.random

    def _start(self, name, function):
        def run():
            function()
            self.scheduler.kill(self.scheduler.process)

        return self.scheduler.start_process(name, run)

    def _await(self, processes):
        for process in processes:
            if process.alive:
                ended = self.world.threading.Event()
                process.on_death.append(ended.set)
                ended.wait()
