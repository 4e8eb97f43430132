"""A simple car on a track of straights and arcs, for the stand-in TORCS."""

import math

HALF_WIDTH, RANGE = 7.5, 200.0
TRACKS = {
    "g-track-1": [(120, 0), (110, 1 / 35), (40, 0), (60, -1 / 40), (150, 1 / 32), (120, 0)],
    "ring": [(10, 0), (40, 1 / 30), (40, -1 / 30), (10, 0)],
}
"""Each piece's length, and its curvature to the left."""

WHEELBASE, FULL_LOCK, GRIP = 2.6, 0.3665, 12.0
RPM_FOR_SPEED = {-1: -545, 0: 0, 1: 409, 2: 259, 3: 191, 4: 150, 5: 123, 6: 105}
IDLE, LIMITER = 942.478, 9584
SHIFT_SECONDS, FREE_RPM_FALL, LOCKING_BRAKE = 0.15, 2500, 0.6


class Car:
    """It goes where it is steered, as far as its tyres' grip allows, so it must brake for bends."""

    def __init__(self, track):
        self.pieces = TRACKS[track]
        self.lap = sum(length for length, _ in self.pieces)
        self.raced, self.left, self.heading, self.speed = 0.0, HALF_WIDTH / 3, 0.0, 0.0
        self.gear, self.rpm, self.clutch_seconds, self.wheel_speed = 0, IDLE, 0.0, 0.0

    @property
    def along(self):
        return (self.raced - 25) % self.lap

    def move(self, seconds, accel, brake, steer, gear):
        self.wheel_speed = self.speed * (brake < LOCKING_BRAKE)
        push = self.engine(seconds, accel, gear) - GRIP * brake - 4e-4 * self.speed**2
        self.speed = max(self.speed + seconds * push, 0)
        most = GRIP / max(self.speed, 1) ** 2
        turn = min(max(math.tan(FULL_LOCK * steer) / WHEELBASE, -most), most)
        metres, curvature = self.speed * seconds, self.pieces[self.piece()[0]][1]
        gained = metres * math.cos(self.heading) / max(1 - curvature * self.left, 0.1)
        self.raced += gained
        self.left += metres * math.sin(self.heading)
        self.heading = math.remainder(self.heading + metres * turn - gained * curvature, math.tau)

    def engine(self, seconds, accel, gear):
        """Its push. A shift opens the clutch: the revs then fall, and other shifts have to wait."""
        if self.clutch_seconds <= 0 and gear != self.gear and gear in RPM_FOR_SPEED:
            self.gear, self.clutch_seconds = gear, SHIFT_SECONDS
        self.clutch_seconds -= seconds
        if self.clutch_seconds > 0:
            self.rpm = max(self.rpm - FREE_RPM_FALL * seconds, IDLE)
            return 0
        ratio = RPM_FOR_SPEED[self.gear]
        self.rpm = max(self.wheel_speed * ratio, IDLE + 3000 * accel * (self.gear < 2))
        return accel * ratio / 50 * (self.rpm < LIMITER)

    def piece(self):
        """The number of the one that it is on, and how much of that lies ahead."""
        ahead = -self.along
        for number, (length, _) in enumerate(self.pieces):
            if (ahead := ahead + length) > 0:
                return number, ahead
        return 0, self.pieces[0][0]

    def beams(self, degrees):
        if abs(self.left) > HALF_WIDTH:
            return [-1] * len(degrees)
        start = self.piece()
        return [self.beam(*start, self.heading - math.radians(each)) for each in degrees]

    def beam(self, number, ahead, angle):
        metres, left = 0.0, self.left
        while metres < RANGE:
            curvature = self.pieces[number][1]
            cross = through_arc if curvature else through_straight
            more, left, angle = cross(left, angle, ahead, curvature)
            metres, number = metres + more, (number + 1) % len(self.pieces)
            if left is None:
                break
            ahead = self.pieces[number][0]
        return min(metres, RANGE)


def through_straight(left, angle, ahead, _):
    """How far a ray goes, and unless it meets an edge, its offset and angle at the piece's end."""
    sin, cos = math.sin(angle) or 1e-9, math.cos(angle)
    edge = (math.copysign(HALF_WIDTH, sin) - left) / sin
    return (edge, None, 0) if edge * cos < ahead else (ahead / cos, left + ahead * sin / cos, angle)


def through_arc(left, angle, ahead, curvature):
    side, radius = math.copysign(1, curvature), abs(1 / curvature)
    inward, own = side * angle, radius - side * left
    nearest, until = own * math.cos(inward), own * math.sin(inward)
    if inward > 0 and abs(nearest) < radius - HALF_WIDTH:
        edge = until - math.sqrt((radius - HALF_WIDTH) ** 2 - nearest**2)
    else:
        edge = until + math.sqrt(max((radius + HALF_WIDTH) ** 2 - nearest**2, 0))
    leaving = inward - ahead / radius
    if nearest <= 0 or math.atan2(until - edge, nearest) > leaving:
        return edge, None, 0
    offset = radius - nearest / math.cos(leaving)
    return until - nearest * math.tan(leaving), side * offset, side * leaving
