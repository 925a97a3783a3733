//! Joiner for the hosts of the inventory. `LOANS_DIR` names the folder of their records.

use bare_metal::BareMetal;
use controllers::cli::Program;

fn main() -> std::process::ExitCode {
    let folder = std::env::var_os("LOANS_DIR").unwrap_or("/var/lib/bare-metal".into());
    Program::all("bare-metal").with_provider(async |_, _| Ok(BareMetal::new(folder))).main()
}
