//! kwok's node groups.
//!
//! A group's target is the size that its templates ask for, or the number of its Nodes if that is
//! more. So only a lowered target needs storing, and one of the group's Nodes carries it.

use std::collections::{BTreeSet, HashMap};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use lifecycle_api::Node;
use lifecycle_core::text::{first_few, one_line};

use super::{Kwok, lowered::Lowered, node, node_keys, templates::Group};
use crate::{Error, NodeGroup, NodeGroups};

const CONCURRENCY: usize = 16;

fn refuse(group: &Group, why: impl std::fmt::Display) -> Error {
    Error::other(one_line(&format!("group {:?} {why}", group.name), 600))
}

fn describe(group: &Group, target: usize) -> NodeGroup {
    NodeGroup::new(&group.name, group.min, group.max, target)
}

fn is_member(node: &Node) -> bool {
    node_keys::is_instance(node) && !node.meta.is_deleting()
}

impl Kwok {
    /// Makes or deletes Nodes until `group` has `size`, and tells `progress` how many of how many
    /// are done. The newest go first, and never one that belongs to a claim.
    pub async fn scale(
        &self,
        group: &str,
        size: usize,
        progress: impl Fn(usize, usize) + Sync,
    ) -> Result<(), Error> {
        let group = self.group(group)?;
        let Group { min, max, .. } = group;
        if !(min..=max).contains(&size) {
            let why = format!("cannot have {size} nodes: min-count is {min}, max-count {max}");
            return Err(refuse(&group, why));
        }
        let members = self.members(&group).await?;
        let total = size.abs_diff(members.len());
        let report = |done| progress(done, total);
        if size > members.len() {
            self.add(&group, total, report).await?;
        } else {
            let mut removable = members.clone();
            removable.retain(|node| {
                !node.meta.annotations.contains(node_keys::CLAIM_UID)
                    && node.owning_claim().is_none()
            });
            let claimed = members.len() - removable.len();
            if claimed > size {
                let why = format!("has {claimed} nodes that belong to claims; delete those claims");
                return Err(refuse(&group, why));
            }
            removable.sort_by_key(|node| std::cmp::Reverse(node.meta.created));
            removable.truncate(total);
            self.remove(removable, report).await?;
        }
        self.store_target(&group, size).await
    }

    fn group(&self, name: &str) -> Result<Group, Error> {
        let inventory = self.inventory();
        inventory.groups.get(name).cloned().ok_or_else(|| {
            let known = match inventory.groups.keys().collect::<Vec<_>>().as_slice() {
                [] => "groups come from templates, and kwok was given none".into(),
                names => format!("the groups are {}", first_few(names, 10)),
            };
            Error::other(one_line(&format!("there is no group {name:?}; {known}"), 600))
        })
    }

    async fn members(&self, group: &Group) -> Result<Vec<Node>, Error> {
        let is_its = |node: &Node| is_member(node) && node_keys::group(node) == Some(&group.name);
        let members = self.api()?.list(None, is_its).await?;
        self.remember_target(group, &members);
        Ok(members)
    }

    fn target(&self, group: &Group, members: &[Node]) -> usize {
        let remembered = self.lowered.lock().get(&group.name).copied();
        let lowered = members.iter().filter_map(Lowered::on).chain(remembered);
        let lowest = lowered.filter(|it| it.from == group.desired).map(|it| it.to).min();
        lowest.unwrap_or(group.desired).max(group.min).max(members.len())
    }

    /// Returns the target, and keeps it for `group_of`.
    fn remember_target(&self, group: &Group, members: &[Node]) -> usize {
        let target = self.target(group, members);
        self.listed_targets.lock().insert(group.name.clone(), target);
        target
    }

    /// Records `target`, unless it follows from the templates and the Nodes.
    async fn store_target(&self, group: &Group, target: usize) -> Result<(), Error> {
        let (to, from) = (target, group.desired);
        if to >= from {
            return Ok(());
        }
        let members = self.members(group).await?;
        if self.target(group, &members) != to
            && let Some(bearer) = members.first()
        {
            self.api()?
                .annotate(bearer, node_keys::TARGET, &format!("{to} instead of {from}"))
                .await?;
        }
        if members.is_empty() {
            self.lowered.lock().insert(group.name.clone(), Lowered { to, from });
        } else {
            self.lowered.lock().remove(&group.name);
        }
        Ok(())
    }

    async fn add(&self, group: &Group, count: usize, report: impl Fn(usize)) -> Result<(), Error> {
        let api = self.api()?;
        let full =
            || refuse(group, format!("cannot grow by {count}: its max-count is {}", group.max));
        if count > group.max {
            return Err(full());
        }
        let new_name = || node_keys::name_for(&group.name, &fastrand::u64(..).to_string());
        let names: Vec<_> = std::iter::repeat_with(new_name).take(count).collect();
        let _slots = self.group_sizes.reserve(api, group, &names).await?.ok_or_else(full)?;

        let create = |name: String| async move {
            api.create(&node::manifest(&node::for_group(group, &name))).await
        };
        let mut creations = stream::iter(names).map(create).buffer_unordered(CONCURRENCY);
        let mut made = Vec::new();
        while let Some(node) = creations.try_next().await? {
            made.extend(node);
            report(made.len());
        }
        if self.group_sizes.is_over(api, group).await? {
            self.remove(made, |_| ()).await?;
            return Err(full());
        }
        Ok(())
    }

    async fn remove(&self, nodes: Vec<Node>, report: impl Fn(usize)) -> Result<(), Error> {
        let api = self.api()?;
        let terminate = |node: Node| async move { api.terminate(&node).await };
        let mut deletions =
            stream::iter(nodes).map(terminate).buffer_unordered(CONCURRENCY).enumerate();
        while let Some((earlier, result)) = deletions.next().await {
            result?;
            report(earlier + 1);
        }
        Ok(())
    }
}

#[async_trait]
impl NodeGroups for Kwok {
    async fn groups(&self) -> Result<Vec<NodeGroup>, Error> {
        let inventory = self.inventory();
        let mut members = HashMap::<String, Vec<Node>>::new();
        if let Some(api) = self.nodes.as_ref().filter(|_| !inventory.groups.is_empty()) {
            for node in api.list(None, is_member).await? {
                if let Some(group) = node_keys::group(&node) {
                    members.entry(group.into()).or_default().push(node);
                }
            }
        }
        let of = |group: &Group| members.get(&group.name).map_or(&[][..], Vec::as_slice);
        let groups = inventory.groups.values();
        Ok(groups.map(|group| describe(group, self.remember_target(group, of(group)))).collect())
    }

    async fn group_of(&self, node: &Node) -> Result<Option<NodeGroup>, Error> {
        let inventory = self.inventory();
        let group = node_keys::group(node).and_then(|name| inventory.groups.get(name));
        Ok(group.map(|group| {
            let listed = self.listed_targets.lock().get(&group.name).copied();
            let by_node = || self.target(group, std::slice::from_ref(node));
            describe(group, listed.unwrap_or_else(by_node).max(group.min))
        }))
    }

    async fn nodes(&self, group: &str) -> Result<Vec<String>, Error> {
        let members = self.members(&self.group(group)?).await?;
        Ok(members.into_iter().map(|node| node.meta.name).collect())
    }

    async fn template(&self, group: &str) -> Result<Node, Error> {
        Ok(node::for_group(&self.group(group)?, &node_keys::name_for(group, "template")))
    }

    async fn grow(&self, group: &str, count: usize) -> Result<(), Error> {
        self.add(&self.group(group)?, count, |_| ()).await
    }

    async fn delete_nodes(&self, group: &str, names: &[String]) -> Result<(), Error> {
        let group = self.group(group)?;
        let members = self.members(&group).await?;
        let target = self.target(&group, &members);
        let mut names: BTreeSet<&String> = names.iter().collect();
        let (to_delete, kept): (Vec<_>, Vec<_>) =
            members.into_iter().partition(|node| names.remove(&node.meta.name));
        if let Some(outsider) = names.first() {
            return Err(refuse(&group, format!("has no node {outsider:?}")));
        }
        if kept.len() < group.min && !to_delete.is_empty() {
            let why = format!("cannot shrink to {}: its min-count is {}", kept.len(), group.min);
            return Err(refuse(&group, why));
        }
        let target = target - to_delete.len();
        self.remove(to_delete, |_| ()).await?;
        self.store_target(&group, target).await
    }

    async fn lower_target(&self, group: &str, count: usize) -> Result<(), Error> {
        let group = self.group(group)?;
        let members = self.members(&group).await?;
        let (target, size, min) = (self.target(&group, &members), members.len(), group.min);
        match target.checked_sub(count).filter(|lower| *lower >= size.max(min)) {
            Some(lower) => self.store_target(&group, lower).await,
            None => Err(refuse(
                &group,
                format!(
                    "cannot lower its target of {target} by {count}: it has {size} nodes, and its \
                     min-count is {min}"
                ),
            )),
        }
    }
}
