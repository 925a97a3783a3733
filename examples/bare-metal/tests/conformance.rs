//! The provider keeps the rules.

use std::sync::Arc;

use bare_metal::BareMetal;

#[tokio::test]
async fn it_passes_the_conformance_suite() -> std::io::Result<()> {
    let folder = tempfile::tempdir()?;
    let report = cloudprovider::conformance::check(Arc::new(BareMetal::new(folder.path()))).await;
    assert!(report.passed(), "{report}");
    Ok(())
}
