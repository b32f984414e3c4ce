//! The memory that this process may still take on the host.

use std::fs;
use std::path::{Path, PathBuf};

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

/// Room for what is not planned: the tokenizer, the pixels and the pages of mapped weights that are
/// in use.
const RESERVE: u64 = 200_000_000;

/// `None` if the system does not say.
fn system() -> Option<System> {
    let mut system = System::new().ok()?;
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    (system.total_memory() > 0).then_some(system)
}

pub(crate) fn total() -> Option<u64> {
    Some(system()?.total_memory())
}

/// What this process holds now.
pub(super) fn resident() -> Option<u64> {
    let own = sysinfo::get_current_pid().ok()?;
    let mut system = System::new().ok()?;
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
    Some(system.process(own)?.memory())
}

/// What can be allocated before the system or a control group runs out, less the reserve.
pub(crate) fn budget() -> Option<u64> {
    let system = system()?;
    let read = |name| fs::read_to_string(Path::new("/proc/self").join(name)).unwrap_or_default();
    let in_groups = room_in_groups(&read("cgroup"), &read("mountinfo"));
    let free = available(&system).min(in_groups.unwrap_or(u64::MAX));
    Some(free - RESERVE.min(free / 2))
}

/// What no program holds, cached files included.
fn available(system: &System) -> u64 {
    if cfg!(target_os = "macos") {
        // What macOS calls available is all that it could compress or swap, which takes in other
        // programs' memory.
        return system.total_memory().saturating_sub(system.used_memory());
    }
    system.available_memory()
}

/// The least room in the process's control group and in those above it, of either version.
///
/// sysinfo has the lowest limit too, but not what the group's neighbours have taken of a limit that
/// they share.
fn room_in_groups(memberships: &str, mounts: &str) -> Option<u64> {
    let mut rooms = Vec::new();
    for mount in mounts.lines() {
        if let Some((top, own)) = own_group(memberships, mount) {
            let groups = own.ancestors().take_while(|group| group.starts_with(top));
            rooms.extend(groups.filter_map(room));
        }
    }
    rooms.into_iter().min()
}

/// For a line of `mountinfo` that can hold memory limits, its folder and that of the process's
/// group.
fn own_group<'a>(memberships: &str, mount: &'a str) -> Option<(&'a Path, PathBuf)> {
    let has_memory = |list: &str| list.split(',').any(|item| item == "memory");
    let (place, file_system) = mount.split_once(" - ")?;
    let is_version_2 = match file_system.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => true,
        ["cgroup", _, options] if has_memory(options) => false,
        _ => return None,
    };
    let own = memberships.lines().find_map(|line| {
        // `ID:CONTROLLERS:PATH`
        let (_, rest) = line.split_once(':')?;
        let (controllers, path) = rest.split_once(':')?;
        let is_for_memory = if is_version_2 {
            controllers.is_empty()
        } else {
            has_memory(controllers)
        };
        is_for_memory.then_some(path)
    })?;
    // A container may have only its own part of the tree mounted.
    let mut paths = place.split(' ').skip(3).map(Path::new);
    let mounted = paths.next()?;
    let top = paths.next()?;
    let below_top = Path::new(own)
        .strip_prefix(mounted)
        .unwrap_or(Path::new(""));
    Some((top, top.join(below_top)))
}

/// A group's limit less what it holds. Cached files do not count, since the system takes them back
/// at need.
fn room(group: &Path) -> Option<u64> {
    let read = |name| fs::read_to_string(group.join(name)).unwrap_or_default();
    let limits = ["memory.max", "memory.high", "memory.limit_in_bytes"].map(read);
    let limit = limits
        .iter()
        .filter_map(|text| text.trim().parse::<u64>().ok())
        .min()?;
    let statistics = read("memory.stat");
    let count = |key| {
        statistics
            .lines()
            .find_map(|line| line.strip_prefix(key)?.parse::<u64>().ok())
    };
    // Version 1 counts the groups below under the first name.
    let anonymous = count("total_rss ").or(count("anon ")).unwrap_or(0);
    let shared = count("total_shmem ").or(count("shmem ")).unwrap_or(0);
    Some(limit.saturating_sub(anonymous).saturating_sub(shared))
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    const VERSION_1: &str = "cgroup cgroup rw,memory";
    const VERSION_2: &str = "cgroup2 cgroup2 rw";

    /// The room when the tree from `mounted` down has these files.
    fn room_with(
        memberships: &str,
        (mounted, file_system): (&str, &str),
        files: &[(&str, &str)],
    ) -> Option<u64> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let mount = format!(
            "30 21 0:26 {mounted} {} rw shared:4 - {file_system}",
            folder.path().display()
        );
        room_in_groups(
            memberships,
            &format!("21 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mount}\n"),
        )
    }

    #[test]
    fn a_container_has_its_limit_less_all_but_cached_files() {
        let statistics = ("memory.stat", "anon_thp 1\nanon 100\nfile 800\nshmem 30");
        let room = |max, high| {
            room_with(
                "0::/\n",
                ("/", VERSION_2),
                &[("memory.max", max), ("memory.high", high), statistics],
            )
        };
        assert_eq!(
            [room("1000", "max"), room("1000", "500"), room("50", "max")],
            [870, 370, 0].map(Some)
        );
        assert_eq!(room("max", "max"), None);

        let statistics = "cache 800\nrss 1\nshmem 2\ntotal_rss 100\ntotal_shmem 30";
        let files = [
            ("memory.limit_in_bytes", "1000"),
            ("memory.stat", statistics),
        ];
        assert_eq!(
            room_with(
                "5:cpu:/a\n4:memory:/docker/1f\n0::/\n",
                ("/docker/1f", VERSION_1),
                &files
            ),
            Some(870)
        );
    }

    #[test]
    fn neighbours_take_from_a_limit_that_is_set_further_up() {
        // The task's own group has no memory controller.
        let files = [
            ("job/memory.max", "1000"),
            ("job/memory.stat", "anon 700"),
            ("job/step/memory.max", "600"),
            ("job/step/memory.stat", "anon 100"),
            ("job/step/task/cgroup.procs", "1"),
            ("job/other/memory.max", "1"),
        ];
        assert_eq!(
            room_with("0::/job/step/task\n", ("/", VERSION_2), &files),
            Some(300)
        );

        let files = [
            ("memory.limit_in_bytes", "9223372036854771712"),
            ("job/memory.limit_in_bytes", "1000"),
            ("job/memory.stat", "rss 0\ntotal_rss 700"),
            ("job/step/memory.limit_in_bytes", "9223372036854771712"),
            ("job/step/memory.stat", "rss 100\ntotal_rss 100"),
        ];
        assert_eq!(
            room_with(
                "4:memory:/pod/job/step\n0::/\n",
                ("/pod", VERSION_1),
                &files
            ),
            Some(300)
        );
        assert_eq!(
            room_with("4:cpu:/pod/job\n", ("/pod", "cgroup cgroup rw,cpu"), &files),
            None
        );
    }
}
