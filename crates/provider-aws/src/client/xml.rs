//! Reads the XML that EC2 and IAM answer with.

use std::collections::BTreeMap;

use serde::{Deserialize, de::DeserializeOwned};

use super::AwsError;

/// A list, whose entries are `<item>` in EC2 and `<member>` in IAM. An empty one may be absent, so a
/// field needs `#[serde(default)]`.
#[derive(Debug, Clone, PartialEq, Deserialize)]
pub(crate) struct Items<T> {
    #[serde(default = "Vec::new", alias = "member")]
    pub(crate) item: Vec<T>,
}

impl<T> Default for Items<T> {
    fn default() -> Self {
        Self { item: Vec::new() }
    }
}

impl<T> std::ops::Deref for Items<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.item
    }
}

impl<T> IntoIterator for Items<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.item.into_iter()
    }
}

/// EC2's `tagSet`, or IAM's `Tags`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(from = "Items<Tag>")]
pub(crate) struct Tags(pub(crate) BTreeMap<String, String>);

#[derive(Deserialize)]
struct Tag {
    #[serde(alias = "Key")]
    key: String,
    #[serde(default, alias = "Value")]
    value: String,
}

impl From<Items<Tag>> for Tags {
    fn from(tags: Items<Tag>) -> Self {
        Self(tags.into_iter().map(|it| (it.key, it.value)).collect())
    }
}

impl Tags {
    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }
}

pub(super) fn read<T: DeserializeOwned>(action: &'static str, text: &str) -> Result<T, AwsError> {
    // serde ignores the root's name, and would take a proxy's page for an empty listing.
    if !text.contains(&format!("<{action}Response")) {
        return Err(AwsError::unreadable(action, format_args!("it is no {action}Response")));
    }
    quick_xml::de::from_str(text).map_err(|error| AwsError::unreadable(action, error))
}

/// The text of the first element called `name`, unless that is empty.
pub(super) fn text_of(xml: &str, name: &str) -> Option<String> {
    let (text, _) = xml.split_once(&format!("<{name}>"))?.1.split_once('<')?;
    let text = quick_xml::escape::unescape(text.trim()).ok()?;
    (!text.is_empty()).then(|| text.into_owned())
}

#[test]
fn a_page_that_is_not_the_reply_is_no_empty_listing() {
    #[derive(Debug, Deserialize)]
    struct Reply {
        #[serde(default, rename = "tagSet")]
        tags: Tags,
    }
    let tags = |text| read::<Reply>("List", text).map(|it| it.tags.0.len()).ok();
    let one = "<ListResponse><tagSet><item><key>a</key><value/></item></tagSet></ListResponse>";
    assert_eq!(tags(one), Some(1));
    assert_eq!(tags("<ListResponse><tagSet/></ListResponse>"), Some(0));
    assert_eq!(tags("<html><body>Welcome</body></html>"), None);
    assert_eq!(tags("<ListResponse><tagSet><item><key>a</key></item>"), None);
}
