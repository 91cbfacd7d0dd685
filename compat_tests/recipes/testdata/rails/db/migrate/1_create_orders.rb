class CreateOrders < ActiveRecord::Migration[6.1]
  def up
    create_table :orders
    execute Rails.root.join("db/broadcast.sql").read
  end
end
