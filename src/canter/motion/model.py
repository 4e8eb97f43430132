"""The humanoid as MuJoCo XML, for simulating and for rendering."""

from canter.motion import body
from canter.motion.clips.clip import RATE

SUBSTEPS = 4
"""Physics steps for each action. With fewer, the feet sink further into the ground on landing."""
_TIMESTEP = 1 / (RATE * SUBSTEPS)
_ARMATURE = 0.02


def simulation_xml() -> str:
    """The model of one humanoid on a plane, with a position motor on each hinge.

    The joints' damping is stable only if it is integrated implicitly, which for a time step `h`
    means `(inertia + h * damping) * acceleration = force`. MuJoCo's own integrators add that term
    after the contact forces are chosen. At an ankle it is many times the foot's inertia, so those
    forces would be too weak, and a standing foot would slip and sink. Here the term is part of each
    joint's armature instead, where the contact solver sees it.
    """
    motors = "".join(
        f'<position joint="{link.name}{axis}" kp="{link.stiffness}" '
        f'forcerange="{-link.torque} {link.torque}"/>'
        for link in body.LINKS
        for axis in range(len(link.limits))
    )
    return f"""
    <mujoco>
      <compiler angle="radian"/>
      <option timestep="{_TIMESTEP}" solver="PGS" iterations="20" tolerance="1e-4">
        <flag eulerdamp="disable" island="disable" midphase="disable"/>
      </option>
      <default><geom friction="0.9"/></default>
      <worldbody><geom type="plane" size="0 0 1"/>{_link(0, "", "")}</worldbody>
      <actuator>{motors}</actuator>
    </mujoco>"""


def rendering_xml(colours: list[str], width: int, height: int) -> str:
    """The model of one humanoid in each of `colours` on a chequered floor, with no motors."""
    humanoids = "".join(_link(0, f"{n}_", f'rgba="{colour} 1"') for n, colour in enumerate(colours))
    return f"""
    <mujoco>
      <compiler angle="radian"/>
      <visual>
        <global offwidth="{width}" offheight="{height}"/>
        <quality shadowsize="1024" offsamples="2" numslices="16" numstacks="8"/>
        <headlight ambient=".45 .45 .45" diffuse=".25 .25 .25" specular="0 0 0"/>
      </visual>
      <statistic extent="3"/>
      <asset>
        <texture type="skybox" builtin="flat" rgb1=".9 .93 .97" rgb2=".9 .93 .97" width="8"/>
        <texture name="tiles" type="2d" builtin="checker" rgb1=".82 .82 .8" rgb2=".7 .7 .68"
                 width="128" height="128"/>
        <material name="floor" texture="tiles" texuniform="true" texrepeat="2 2"/>
      </asset>
      <worldbody>
        <light directional="true" dir="-.3 .4 -1" diffuse=".5 .5 .5" specular="0 0 0"/>
        <geom type="plane" size="0 0 1" material="floor"/>{humanoids}
      </worldbody>
    </mujoco>"""


def _link(index: int, prefix: str, look: str) -> str:
    link = body.LINKS[index]
    if not link.radius:
        shape = f'type="box" size="{_spaced(link.half)}"'
    else:
        shape = (
            f'type="{"capsule" if link.half[2] else "sphere"}" size="{link.radius} {link.half[2]}"'
        )
    damping = body.DAMPING_SECONDS * link.stiffness
    joints = "".join(
        f'<joint name="{prefix}{link.name}{axis}" axis="{_spaced(body.AXES[axis])}" '
        f'range="{_spaced(limits)}" damping="{damping}" '
        f'armature="{_ARMATURE + _TIMESTEP * damping}"/>'
        for axis, limits in enumerate(link.limits)
    )
    below = (_link(child, prefix, look) for child, up in enumerate(body.PARENTS) if up == index)
    return (
        f'<body pos="{_spaced(link.joint)}">{joints if index else "<freejoint/>"}'
        f'<geom {shape} pos="{_spaced(link.centre)}" mass="{link.mass}" {look}/>'
        f"{''.join(below)}</body>"
    )


def _spaced(numbers: tuple[float, ...]) -> str:
    return " ".join(map(str, numbers))
