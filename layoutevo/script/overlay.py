"""A view of the whole file system in which every write lands in a scratch folder.

Each mount gets an overlay, whose upper folder takes the changes. What cannot be overlaid is read-only.
Linux sets two limits to a user who is not root:

- A folder with a mount somewhere below it cannot be overlaid. It is rebuilt in the scratch folder, and each
  of its entries is dealt with by itself.
- An overlay cannot copy up what belongs to another user or group. Such folders and small files get a
  replica in the upper folder beforehand, around the places that the script is likely to write.
"""

import os
import shutil
import stat
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from layoutevo.script import linux
from layoutevo.script.starts import SOURCE_FOLDER

_ROOT, _PROCESSES, _DEVICES, _SHARED_MEMORY = map(Path, ("/", "/proc", "/dev", "/dev/shm"))
_NOT_FILES = (_PROCESSES, _DEVICES, Path("/sys"))
# Replicas are made for each run, so these keep that quick.
_LARGEST_REPLICA, _MOST_REPLICATED_BYTES, _MOST_SEARCHED_ENTRIES = 16 << 20, 64 << 20, 20_000
_ACCESS_BITS = {os.R_OK: stat.S_IRUSR, os.W_OK: stat.S_IWUSR, os.X_OK: stat.S_IXUSR}
_WHITEOUT = stat.S_IFCHR  # a device with the number 0 in an upper folder hides the file of that name


class _Way(Enum):
    OVERLAID = auto()
    REBUILT = auto()
    READ_ONLY = auto()


class View:
    """The plan of the view, which serves for every run.

    `places` are the real paths that the script is likely to write. Whatever appears in `run_folder` from
    now on stays hidden, and so does that folder itself if it does not exist yet.
    """

    def __init__(self, scratch: Path, places: Collection[Path], run_folder: Path | None) -> None:
        self.is_privileged, self._scratch = linux.is_privileged(), scratch
        self._run_folder, self._earlier_entries = run_folder, _entries(run_folder) if run_folder else []
        absent = [one for one in _way_to(run_folder or _ROOT) if not os.path.lexists(one)]
        self._absent = absent[:1]
        usual = [scratch, Path("/var/tmp"), Path(os.path.realpath(os.path.expanduser("~")))]
        self._known = {one for place in (*places, *usual, run_folder or _ROOT) for one in _way_to(place)}
        # This search also mounts any automounts on its way.
        wanted = [
            *filter(os.path.isdir, self._known),
            *([] if self.is_privileged else _needing_replicas(places)),
        ]
        self._mounts = {
            point: mount
            for point, mount in linux.mounts().items()
            if point == _SHARED_MEMORY or not any(map(point.is_relative_to, _NOT_FILES))
        }
        self._above_mounts = {folder for point in (*self._mounts, *_NOT_FILES) for folder in point.parents}
        self._ways = dict.fromkeys(_NOT_FILES, _Way.READ_ONLY)
        self._replicas: dict[Path, int] = {}  # with their modes
        self._spare_bytes = _MOST_REPLICATED_BYTES
        for point in sorted({_ROOT, _SHARED_MEMORY, *self._mounts}):
            self._plan(point)
        for path in wanted:
            with suppress(OSError):
                if path.is_dir() or self._affords_copy(path):
                    self._replicas |= {one: _own_mode(one) for one in _way_to(path)}
        self._numbers = {path: str(n) for n, path in enumerate(sorted(self._ways))}

    def _plan(self, path: Path) -> None:
        mount = self._mounts.get(path, linux.Mount("", True))
        if mount.file_system == "autofs":  # to look inside would mount everything that it offers
            self._replicas[path], entries = stat.S_IFDIR | 0o555, []
        elif os.path.lexists(path):
            self._replicas[path] = _own_mode(path)
            is_folder = stat.S_ISDIR(self._replicas[path])
            if not (is_folder and mount.is_writable) or path in _NOT_FILES:
                self._ways[path] = _Way.READ_ONLY
                return
            if self.is_privileged or path not in self._above_mounts:
                self._ways[path] = _Way.OVERLAID
                return
            entries = _entries(path)
        else:
            return
        self._ways[path] = _Way.REBUILT
        entries += [one for one in (*self._known, *self._above_mounts) if one.parent == path != one]
        for entry in sorted({*entries} - self._mounts.keys()):
            with suppress(OSError):
                if entry.is_symlink() or self._affords_copy(entry):
                    self._replicas[entry] = _own_mode(entry)
                else:
                    self._plan(entry)

    def _affords_copy(self, file: Path) -> bool:
        if not (file.is_file() and os.access(file, os.R_OK | os.W_OK)):
            return False
        if (size := file.stat().st_size) > min(_LARGEST_REPLICA, self._spare_bytes):
            return False
        self._spare_bytes -= size
        return True

    def uppers(self, folder: Path) -> dict[Path, Path]:
        """The folders that take the changes of a run, by the paths that they stand for."""
        return {
            path: folder / number
            for path, number in self._numbers.items()
            if self._ways[path] != _Way.READ_ONLY
        }

    def prepare(self, folder: Path) -> None:
        """Make the upper folders of one run."""
        uppers = self.uppers(folder)
        for one in (folder / "root", *uppers.values(), *map(_work_folder, uppers.values())):
            one.mkdir(parents=True)

        def in_upper(path: Path) -> Path | None:
            top = next((one for one in path.parents if one in self._ways), None)
            place = uppers[top] / path.relative_to(top) if top in uppers else None
            return place if place and place.parent.is_dir() else None

        made = [*uppers.items()]
        for path, mode in sorted(self._replicas.items()):
            if not (replica := in_upper(path)):
                continue
            with suppress(FileNotFoundError):
                if stat.S_ISDIR(mode):
                    replica.mkdir()
                elif path in self._ways:
                    replica.touch()  # to mount the file on
                else:
                    shutil.copyfile(path, replica, follow_symlinks=False)
                made += [(path, replica)] * (not stat.S_ISLNK(mode))
        for path in self._hidden():
            if (whiteout := in_upper(path)) and self._ways.get(path.parent) != _Way.REBUILT:
                os.mknod(whiteout, _WHITEOUT)
        for path, replica in sorted(made, reverse=True):
            if self._ways.get(path) in (None, _Way.OVERLAID):
                with suppress(OSError):
                    real = path.stat()
                    os.utime(replica, ns=(real.st_atime_ns, real.st_mtime_ns))
                    if self.is_privileged:
                        os.chown(replica, real.st_uid, real.st_gid)
            replica.chmod(stat.S_IMODE(self._replicas[path]))

    def _hidden(self) -> set[Path]:
        if self._absent or not self._run_folder:
            return {*self._absent}
        return {*_entries(self._run_folder)} - {*self._earlier_entries}

    def enter(self, folder: Path, real: Collection[Path], covers: Mapping[Path, Path]) -> None:
        """Move this process, which has private mounts, into the view that was prepared in a folder.

        The `real` folders are let through. Each key of `covers` is a file that shows its value's content.
        """
        root, cwd = folder / "root", os.getcwd()

        def inside(path: Path) -> Path:
            return root / path.relative_to(_ROOT)

        for path, number in self._numbers.items():
            if not os.path.exists(inside(path)):  # it is gone, or lies in a folder that the user cannot enter
                continue
            if path == _PROCESSES:  # CUDA names its threads there
                linux.bind(path, inside(path))
            elif self._ways[path] == _Way.REBUILT:
                linux.bind(folder / number, inside(path))
            elif self._ways[path] == _Way.READ_ONLY:
                _show_read_only(path, inside(path))
            else:
                try:
                    self._overlay(path, folder / number, inside(path))
                except OSError:
                    _show_read_only(path, inside(path))
        linux.mount("tmpfs", inside(self._scratch))
        for path in (*real, self._scratch / SOURCE_FOLDER):
            inside(path).mkdir(parents=True, exist_ok=True)
            linux.bind(path, inside(path))
        for path, content in covers.items():
            linux.bind(content, inside(path))
            linux.make_read_only(inside(path))
        os.chroot(root)
        os.chdir(cwd)

    def try_out(self) -> None:
        """Raises `OSError` if this process, which has private mounts, cannot make overlays."""
        lower, upper, target = (self._scratch / name for name in ("lower", "upper", "target"))
        for one in (lower, upper, _work_folder(upper), target):
            one.mkdir()
        self._overlay(lower, upper, target)
        linux.make_read_only(target)

    def _overlay(self, lower: Path, upper: Path, target: Path) -> None:
        """Descriptors stand in for the paths, in which a comma or a colon would count as a separator."""
        paths = {"lowerdir": lower, "upperdir": upper, "workdir": _work_folder(upper)}
        opened = {option: os.open(path, os.O_PATH) for option, path in paths.items()}
        options = [f"{option}=/proc/self/fd/{descriptor}" for option, descriptor in opened.items()]
        # Only root may have folders that can be renamed, and hard links that stay one file.
        options += ["redirect_dir=on,index=on,metacopy=off" if self.is_privileged else "userxattr"]
        try:
            linux.mount("overlay", target, ",".join(options))
        finally:
            for descriptor in opened.values():
                os.close(descriptor)


def _work_folder(upper: Path) -> Path:
    """Each overlay needs one beside its upper folder."""
    return upper.with_suffix(".work")


def _show_read_only(path: Path, target: Path) -> None:
    try:
        linux.bind(path, target)
    except OSError:  # what the user cannot reach stays empty
        return
    linux.make_read_only(target)


def _way_to(path: Path) -> list[Path]:
    return [*reversed(path.parents), path]


def _entries(folder: Path) -> list[Path]:
    try:
        return [*folder.iterdir()]
    except OSError:
        return []


def _own_mode(path: Path) -> int:
    """The mode of a replica, which belongs to the user: it allows them what the real one does."""
    real = path.lstat()
    if real.st_uid == os.geteuid():
        return real.st_mode
    return real.st_mode & ~stat.S_IRWXU | sum(
        bit for how, bit in _ACCESS_BITS.items() if os.access(path, how)
    )


def _needing_replicas(places: Collection[Path]) -> Iterator[Path]:
    """What has another owner or group, at and below the places, and the folders that links there lead to."""
    waiting, seen = deque(places), set[Path]()
    while waiting and len(seen) < _MOST_SEARCHED_ENTRIES:
        if (path := waiting.popleft()) in seen or any(map(path.is_relative_to, _NOT_FILES)):
            continue
        seen.add(path)
        with suppress(OSError):
            if stat.S_ISLNK((real := path.lstat()).st_mode):
                waiting.append(target := Path(os.path.realpath(path, strict=True)))
                yield target if target.is_dir() else target.parent
                continue
            if (real.st_uid, real.st_gid) != (os.geteuid(), os.getegid()):
                yield path
            waiting += _entries(path)
