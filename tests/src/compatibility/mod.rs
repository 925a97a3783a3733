//! Checks today's code against what was recorded from each release, in `testdata`.
//!
//! The tests of stored objects assert what Joiner does, and read no annotation back. They must
//! still pass when a later release keeps a record elsewhere.

mod interface;
mod management;
mod moves;
mod records;
mod restore;
mod scene;
mod stored;

const RELEASES: [&str; 2] = ["c8ef7b9", "cf2e7cf"];

fn recording(release: &str, file: &str) -> String {
    let path = crate::harness::workspace().join("tests/testdata").join(release).join(file);
    std::fs::read_to_string(path).unwrap()
}
