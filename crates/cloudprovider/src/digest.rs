//! A hash that is the same in every process and release, for names and annotations.

/// The 64-bit FNV-1a hash of `text`, as 16 hexadecimal digits.
pub fn digest(text: &str) -> String {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    format!("{:016x}", text.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}

#[test]
fn it_never_changes() {
    assert_eq!(digest("foobar"), "85944171f73967e8");
}
